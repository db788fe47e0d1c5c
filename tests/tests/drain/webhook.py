"""An admission webhook on evictions. Each request takes its answer from the next line of `answers`; the last stays."""

import json
import ssl
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer, *rest = Path("answers").read_text().split()
        Path("answers").write_text("\n".join(rest or [answer]))
        if answer == "drop":
            return
        verdict = {"uid": asked["request"]["uid"], "allowed": answer == "allow"}
        verdict["status"] = {"code": 500, "message": "the broker is being moved"}
        body = json.dumps({"apiVersion": asked["apiVersion"], "kind": asked["kind"], "response": verdict}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
server = HTTPServer(("127.0.0.1", 9443), Webhook)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
