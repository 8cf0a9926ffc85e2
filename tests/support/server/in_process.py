"""The server's app in the test's own process, where its memory and its work can be counted."""

import asyncio

import httpx
from prometheus_client.parser import text_string_to_metric_families

from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from support.engines import runtime_of


class InProcess:
    def __init__(self, llm, **limits):
        self.runtime = runtime_of(llm)
        self.app = create_app(self.runtime, ["m"], (), ServerLimits(**limits))

    async def request(self, method, path, **options):
        transport = httpx.ASGITransport(self.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **options)

    def get(self, path):
        return asyncio.run(self.request("GET", path))

    def post(self, path, **options):
        return asyncio.run(self.request("POST", path, **options))

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def hang_up(self, condition, path, **options):
        """Posts a request, and disconnects once the condition holds."""
        request = httpx.Request("POST", f"http://localhost{path}", **options)
        messages = [{"type": "http.request", "body": request.read()}]

        async def receive():
            while not (messages or condition()):
                await asyncio.sleep(0.01)
            return messages.pop() if messages else {"type": "http.disconnect"}

        headers = [(name.lower(), value) for name, value in request.headers.raw]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await self.app(scope | {"headers": headers}, receive, asyncio.Queue().put)
