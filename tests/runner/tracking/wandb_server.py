"""A mock of W&B's server on the loopback address, with the requests that the real client needs to log a run."""

import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.runner.tracking.offline_runs import select_metric_rows


@dataclass
class StoredRun:
    history: list = field(default_factory=list)  # lines of JSON
    summary: str = "{}"

    @property
    def rows(self):
        return select_metric_rows(map(json.loads, self.history))


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.runs, self.deleted_ids = {}, set()
        self.upload_status = 200

    def delete_run(self, run_id):
        del self.runs[run_id]
        self.deleted_ids.add(run_id)

    def handle_upload(self, run_id, files):
        if (status := self.upload_status if run_id in self.runs else 404) != 200:
            return status, {"error": "upload rejected"}
        run = self.runs[run_id]
        if history := files.get("wandb-history.jsonl"):
            run.history[history["offset"] :] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        return 200, {}

    def handle_graphql(self, operation, variables):
        run_id, project = variables.get("name"), {"name": "project", "entity": {"name": "entity"}}
        if operation == "UpsertBucket":
            run_id = run_id or variables["id"]
            if run_id in self.deleted_ids:
                return 410, {"errors": [{"message": f"run {run_id} was previously created and deleted"}]}
            run = self.runs.setdefault(run_id, StoredRun())
            run.summary = variables.get("summaryMetrics") or run.summary
            return 200, {"data": {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}}
        if operation == "RunResumeStatus" and (run := self.runs.get(run_id)):
            bucket = {"id": run_id, "name": run_id, "summaryMetrics": run.summary, "wandbConfig": '{"t": {}}'}
            bucket |= {"historyLineCount": len(run.history), "eventsLineCount": 0, "logLineCount": 0}
            bucket |= {"historyTail": json.dumps(run.history[-1:]), "eventsTail": "[]", "config": "{}"}
            return 200, {"data": {"model": project | {"bucket": bucket}}}
        if operation == "CreateRunFiles":
            return 200, {"data": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}}
        return 200, {"data": {}}


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/file_stream"):
            status, response = self.server.handle_upload(self.path.split("/")[-2], request.get("files") or {})
        else:
            status, response = self.server.handle_graphql(request.get("operationName"), request.get("variables") or {})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass
