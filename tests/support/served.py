"""`mtp serve`, really started, with the official `openai` client."""

import contextlib
import re
import subprocess
import time
import urllib.error
import urllib.request

import openai
from prometheus_client.parser import text_string_to_metric_families

from environment import program

ASKED = [{"role": "user", "content": "Explain: sockets"}]


class Served:
    def __init__(self, process):
        self.process, line = process, process.stderr.readline()
        found = re.search(r"at (http://127.0.0.1:\d+)/v1", line)
        assert found, line + process.stderr.read()
        self.url = found[1]
        self.client = openai.OpenAI(base_url=self.url + "/v1", api_key="secret", max_retries=0, timeout=120)

    def chat(self, messages=ASKED, **settings):
        settings = {"temperature": 0, "max_tokens": 24} | settings
        return self.client.chat.completions.create(model="any", messages=messages, **settings)

    def complete(self, **settings):
        return self.client.completions.create(model="any", **settings)

    def fetch(self, path, body=None, key="secret"):
        request = urllib.request.Request(self.url + path, body, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_for(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never became {value}")


@contextlib.contextmanager
def serving(*flags):
    line = [program("mtp"), "serve", "--port", "0", "--api-key", "secret", *map(str, flags)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Served(process)
        finally:
            process.kill()
