"""A mock W&B server on loopback, which answers the requests of the wandb 0.32 client."""

import base64
import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override
from urllib.parse import quote, unquote

API_KEY = "0" * 40
ENTITY = "me"
AUTHORIZATION = "Basic " + base64.b64encode(f"api:{API_KEY}".encode()).decode()
POLL_INTERVAL_S = 0.02


@dataclass
class ReceivedRun:
    """Everything that the client has sent for one run."""

    fields: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


class WandbServer(ThreadingHTTPServer):
    """Accepts only `API_KEY` and `ENTITY`, and stores what it receives.

    Attributes:
        runs: The `ReceivedRun` of each run id.
        artifacts: The files of each committed artifact, as bytes by name.
        views: The specification of each saved workspace.
        requests: The first line of each HTTP request.
        is_stalled: While this is true, file uploads get no response.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(ReceivedRun)
        self.artifacts = {}
        self.views = []
        self.requests = []
        self.is_stalled = False
        self.shutdown_event = threading.Event()
        self._uncommitted_artifacts = defaultdict(dict)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[POLL_INTERVAL_S], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def handle_graphql(self, operation, variables):
        """Return the `data` of the response to a GraphQL operation."""
        inputs = variables.get("input") or variables
        match operation.lower():
            case "viewer" | "getviewer" | "getdefaultentity":
                viewer = {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}"}
                return {"viewer": viewer | {"teams": {"edges": []}}}
            case "serverfeaturesquery":
                return {"serverInfo": {"features": []}}
            case "upsertbucket":
                name = inputs.get("name") or inputs["id"]
                run = self.runs[name]
                run.fields |= {key: value for key, value in inputs.items() if value is not None}
                project = {"name": run.fields["project"], "entity": {"name": ENTITY}}
                return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
            case "createrunfiles":
                files = [
                    {"name": name} | self._build_upload_target("run", inputs["run"], name)
                    for name in inputs["files"]
                ]
                return {"createRunFiles": {"runID": inputs["run"], "files": files}}
            case "artifacttype":
                return {"project": {"artifact": None}}
            case "createartifact":
                artifact = {"id": inputs["artifactCollectionName"], "state": "PENDING"}
                return {"createArtifact": {"artifact": artifact | {"artifactSequence": {}}}}
            case "createartifactmanifest":
                file = self._build_upload_target("artifact", inputs["artifactID"], "_")
                return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}
            case "createartifactfiles":
                nodes = [
                    self._build_upload_target("artifact", file["artifactID"], file["name"])
                    | {"storagePath": file["name"], "artifact": {"id": file["artifactID"]}}
                    for file in inputs["artifactFiles"]
                ]
                edges = [{"node": node} for node in nodes]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "commitartifact":
                name = inputs["artifactID"]
                self.artifacts[name] = self._uncommitted_artifacts[name]
                return {"commitArtifact": {"artifact": {"id": name}}}
            case "upsertview2":
                self.views.append(json.loads(inputs["spec"]))
                return {"upsertView": {"view": {"id": "1", "name": inputs["name"]}}}
        return {}

    def handle_file_stream(self, run_id, message):
        """Store the history rows, the summary and the exit code that a run streams."""
        run = self.runs[run_id]
        files = message.get("files") or {}
        for line in files.get("wandb-history.jsonl", {}).get("content", []):
            run.history.append(json.loads(line))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(line)
        if message.get("complete"):
            run.exit_code = message["exitcode"]

    def store_file(self, owner_type, owner_id, name, content):
        """Store an uploaded file. `owner_type` is "run" or "artifact"."""
        if owner_type == "run":
            self.runs[owner_id].files[name] = content
        else:
            self._uncommitted_artifacts[owner_id][name] = content

    def _build_upload_target(self, owner_type, owner_id, name):
        url = f"{self.url}/{owner_type}/{owner_id}/{quote(name)}"
        return {"uploadUrl": url, "uploadHeaders": []}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read_body()
        if self.headers["Authorization"] != AUTHORIZATION:
            return self._send_json({"errors": [{"message": "user is not logged in"}]}, 401)
        if self.path.endswith("/file_stream"):
            self.server.handle_file_stream(self.path.split("/")[-2], json.loads(body))
            return self._send_json({"exitcode": None, "limits": {}})
        if self.path != "/graphql":
            return self._send_json({}, 404)
        message = json.loads(body)
        variables = message.get("variables") or {}
        entity = variables.get("entity") or variables.get("entityName") or ENTITY
        if entity != ENTITY:
            return self._send_json({"errors": [{"message": "permission denied"}]}, 403)
        operation = re.search(r"(?:query|mutation)\s+(\w+)", message["query"])[1]
        return self._send_json({"data": self.server.handle_graphql(operation, variables)})

    def do_PUT(self):
        body = self._read_body()
        if self.server.is_stalled:
            self.server.shutdown_event.wait()
            return
        _, owner_type, owner_id, name = unquote(self.path).split("/", 3)
        self.server.store_file(owner_type, owner_id, name, body)
        self._send_json({})

    @override
    def parse_request(self):
        self.server.requests.append(self.raw_requestline)
        return super().parse_request()

    @override
    def log_message(self, *_):
        pass

    def _read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def _send_json(self, message, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(message).encode())
