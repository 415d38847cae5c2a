"""How a config names a server, and where its key comes from."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

Dialect = Literal["mtp", "llama.cpp", "ik_llama.cpp", "vllm", "sglang", "mlx-vlm", "mtplx", "openai"]
MAX_SERVERS = 100


def key_variable(name: str) -> str:
    """The environment variable with that server's key. A config cannot choose it, or it could send any secret."""
    return "MTP_BENCH_KEY_" + re.sub(r"\W", "_", name).upper()


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,39}", name, re.ASCII):
        raise ValueError("a server's name is up to 40 letters, digits and . _ + -")
    return name


def checked_url(text: str) -> str:
    """The server's root, without `/v1` or a route. No message repeats the text, which may hold a key."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("give an address such as http://127.0.0.1:8080")
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(f"an address is stored, so it may hold no key or query; put a key in {key_variable('name')}")
    return f"{url.scheme}://{url.netloc}" + re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url.path)


def named_servers(value: Any) -> Any:
    """A list of servers' settings, from one, from a mapping by name, or from flags: NAME=URL and NAME@BLOCK=URL."""
    if isinstance(value, dict) and not isinstance(value.get("name"), str):
        value = [(own if isinstance(own, dict) else {"url": own}) | {"name": name} for name, own in value.items()]
    given = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(given) <= MAX_SERVERS:
        raise ValueError(f"give from 1 to {MAX_SERVERS} servers")
    servers: list[Any] = []
    by_block: dict[str, dict[str, str]] = {}
    for item in given:
        if not isinstance(item, str):
            servers.append(item)
        elif not (found := re.fullmatch(r"([^=@:/]+)(?:@(\d+))?=(.+)", item.strip())):
            raise ValueError("give a server as NAME=URL, or as NAME@BLOCK=URL if it was started with that block size")
        elif not found[2]:
            servers.append({"name": found[1], "url": found[3]})
        else:
            if found[1] not in by_block:
                servers.append({"name": found[1], "urls": by_block.setdefault(found[1], {})})
            if by_block[found[1]].setdefault(found[2], found[3]) != found[3]:
                raise ValueError("one server has two addresses for a block size; keep one")
    return servers
