"""Runs the ollama command against a server, in a network namespace. It prints the outputs as JSON.

python -m support.server.ollama_session OLLAMA CONFIG PICTURE
"""

import json
import os
import subprocess
import sys

from support.cluster.isolated import is_isolated
from support.server.serving import serve, until

if __name__ == "__main__":
    assert is_isolated()
    program, config, picture = sys.argv[1:]
    with serve(f"--config={config}") as server:

        def ollama(*words):
            environment = os.environ | {"OLLAMA_HOST": server.url}
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            done = subprocess.run([program, *words], env=environment, timeout=120, **options)
            return {"status": done.returncode, "out": done.stdout, "err": done.stderr}

        outputs = {
            "list": ollama("list"),
            "show": ollama("show", "seeing"),
            "run": ollama("run", "seeing", f"What is in {picture}"),
            "ps": ollama("ps"),
            "stop": ollama("stop", "seeing"),
        }
        until(lambda: not server.http.get("/api/ps").json()["models"])
        outputs |= {"later": ollama("ps"), "unknown": ollama("run", "nothing", "Hello")}
    print(json.dumps(outputs))
