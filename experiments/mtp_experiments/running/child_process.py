"""A `Host` in a process of its own. Jobs and results are lines of JSON."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from typing import Any

from mtp import MtpError
from mtp.prompt_files import PromptRecord

from ..planning.arms import Arm
from .failures import failure
from .trial import Host, Job


class ChildHost:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def measure(self, job: Job) -> dict[str, Any]:
        if self._process is None:
            line = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(asdict(job)), file=process.stdin, flush=True)
        if (answer := process.stdout.readline()).endswith("\n"):
            return dict(json.loads(answer))
        status = process.wait()
        self.close()  # the next job gets a new one
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return failure(MtpError(f"the arm's process {ending}"))

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a researcher's drafter may print
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(line)
        os._exit(0)  # the parent is gone, and a trial that ran on would disturb whatever is timed next

    threading.Thread(target=listen, daemon=True).start()
    host = Host({})
    while True:
        job = json.loads(jobs.get())
        job |= {"arm": Arm(**job["arm"]), "prompt": PromptRecord(**job["prompt"])}
        job |= {"companions": [PromptRecord(**prompt) for prompt in job["companions"]]}
        print(json.dumps(host.measure(Job(**job))), file=answers, flush=True)


if __name__ == "__main__":
    main()
