"""A server that answers as other engines are documented to. No such engine runs here."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OWNERS = {"llama.cpp": "llamacpp", "ik_llama.cpp": "llamacpp", "mlx-vlm": None, "openai": "someone"}
# With drafts, 13 tokens follow the first in 6 rounds, of which 5 have two drafts: 1 accepts one, 3 both, and 1 none.
TOKENS, HISTOGRAM = 14, [1, 1, 3]


def _ending(dialect, drafts):
    """What the last chunk has beside `usage`. Every server's own speed comes to 100 tok/s."""
    timings = {"prompt_n": 9, "prompt_ms": 20.0, "predicted_n": TOKENS, "predicted_ms": 130.0}
    timings |= {"draft_n": 10, "draft_n_accepted": 7} if drafts else {}
    depths = [{"depth": 1, "draft_n": 5, "draft_n_accepted": 4}, {"depth": 2, "draft_n": 5, "draft_n_accepted": 3}]
    steps = {"num_draft_tokens": 10, "num_accepted_draft_tokens": 7, "num_spec_steps": 5}
    times = {"time_to_first_token_ms": 20.0, "mean_itl_ms": 10.0, "tokens_per_second": 93.3}
    details = {"spec_num_proposed_drafts": 10, "spec_num_correct_drafts": 7, "spec_verify_ct": 5}
    stats = {"decode_elapsed_s": 0.13, "cached_tokens": 0, "mtp_depth": 2, "verify_calls": 5}
    nulls = dict.fromkeys(("draft_n", "draft_n_accepted", "draft_rounds"))
    vlm = {"peak_memory": 1.0, "predicted_per_second": 100.0, "predicted_ms": 140.0}
    return {
        "llama.cpp": {"timings": timings | {"cache_n": 0}},
        "ik_llama.cpp": {"timings": timings | ({"draft_by_depth": depths} if drafts else {})},
        "vllm": {"metrics": times | {"speculative_decoding": drafts and steps | {"acceptance_histogram": HISTOGRAM}}},
        "sglang": {
            "sglext": {"spec_tokens_details": drafts and details | {"spec_correct_drafts_histogram": HISTOGRAM}}
        },
        "mlx-vlm": {"timings": timings | vlm | ({"draft_rounds": 5} if drafts else nulls)},
        "mtplx": {"timings": timings, "mtplx_stats": stats | {"accepted_by_depth": [4, 3]}},
    }.get(dialect, {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        mock, prefix = self.server, self.server.dialect.replace(".", "")
        added = {"drafts_total": 5, "draft_tokens_total": 10, "accepted_tokens_total": 7}
        added |= {f'accepted_tokens_per_pos_total{{position="{at}"}}': n for at, n in enumerate((4, 3))}
        pages = {
            "/v1/models": json.dumps({"data": [{"id": "m", "owned_by": OWNERS.get(mock.dialect, mock.dialect)}]}),
            "/props": json.dumps({"system_prompt": ""} if mock.dialect == "ik_llama.cpp" else {}),
            "/metrics": "".join(f"{prefix}:spec_decode_num_{key} {n * mock.drafted}.0\n" for key, n in added.items()),
        }
        self._send(200, pages[self.path])

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.requests.append(body | {"headers": dict(self.headers)})
        fault = mock.fault(body)
        if fault == "429":
            return self._send(429, json.dumps({"error": {"message": f"slow down, {self.headers['Authorization']}"}}))
        self._send(200, {"html": "<html>", "nonsense": "data: {]\n\n"}.get(fault, ""))
        drafts = body.get("speculative.n_max", body.get("depth", mock.drafts)) or None
        mock.drafted += bool(drafts)
        with contextlib.suppress(OSError):
            while fault == "stalls":
                self.wfile.write(b": working\n\n")
                time.sleep(0.02)
            for event in self._events(drafts, fault) if fault not in ("html", "nonsense") else ():
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
                time.sleep(0.001)

    def _events(self, drafts, fault):
        yield {"choices": [{"delta": {"role": "assistant"}}]}
        yield from ({"choices": [{"delta": {"content": " a b"}}]} for _ in range(TOKENS // 2))
        if fault != "stops":
            yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}
            usage = {"prompt_tokens": 9, "completion_tokens": "many" if fault == "words" else TOKENS}
            usage["prompt_tokens_details"] = {"cached_tokens": 5 * (fault == "cached")}
            yield {"choices": [], "usage": usage} | _ending(self.server.dialect, drafts)


@contextlib.contextmanager
def mock_server(dialect, drafts=0):
    """Set its `fault` to a function from a request's body to what goes wrong."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as mock:
        mock.dialect, mock.drafts, mock.drafted, mock.requests, mock.fault = dialect, drafts, 0, [], lambda body: None
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()
