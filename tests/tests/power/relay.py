"""Takes `sushy-emulator`'s notices of a machine's power, on the port that it is given, and has `lab-switch` follow them."""

import http.server
import json
import subprocess
import sys


class Relay(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        system = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subprocess.run(["lab-switch", system["name"], system["power_state"].lower()], check=True)
        self.send_response(200)
        self.end_headers()


http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Relay).serve_forever()
