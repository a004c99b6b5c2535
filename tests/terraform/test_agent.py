"""A first apply in a project that has no service agent yet."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.terraform.workspace import SOURCE, TerraformError

COMMAND = "gcloud beta services identity create --service=pubsub.googleapis.com --project="
MISSING = "Service account service-42@gcp-sa-pubsub.iam.gserviceaccount.com does not exist."


class NewProject(BaseHTTPRequestHandler):
    """Has empty policies, and refuses to add the agent to one."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        refused = ":setIamPolicy" in self.path
        self.send_response(400 if refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"code": 400, "message": MISSING}} if refused else {}).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def test_it_stops_with_the_command_to_run_before_making_a_topic_that_needs_the_agent(workspace):
    with ThreadingHTTPServer(("127.0.0.1", 0), NewProject) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        module = workspace()
        module.use_provider(kms_custom_endpoint=url, pubsub_custom_endpoint=url)
        topics = {"jobs": {"kms_key_name": "projects/fresh-project/locations/us/keyRings/r/cryptoKeys/k"}}
        try:
            with pytest.raises(TerraformError) as caught:
                module.apply(project_id="fresh-project", project_number="42", topics=topics)
        finally:
            server.shutdown()

    assert MISSING in " ".join(str(caught.value).split())
    assert COMMAND in str(caught.value)
    assert not any("/topics/" in path for path in server.paths)


def test_every_grant_to_the_agent_has_the_command_on_the_line_that_terraform_quotes():
    text = "".join(path.read_text() for path in SOURCE.glob("*.tf"))
    resources = re.findall(r"^(resource .*?)\n(.*?)^}", text, re.DOTALL | re.MULTILINE)
    grants = [(line, body) for line, body in resources if "local.service_agent" in body]
    assert grants
    for line, body in grants:
        assert COMMAND in line
        assert "google_workload_identity_service_agent.pubsub" in body
