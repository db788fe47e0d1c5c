"""What stands between a laptop and a cluster in an office, on loopback.

Proxies for HTTP and SOCKS5, which want a password; a TLS gateway in front of `kubectl proxy`; and an
OIDC issuer that takes each refresh token once, and whose ID token is the file `office/token`.
"""

import asyncio
import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

LOGIN = b"dana:p@ss"
# The proxies lead only to the lab's API server, and they alone know its second name.
SERVER = "10.77.0.11"
NAMES = (SERVER, "api.office.test")


async def copy(reader, writer):
    with contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


async def relay(reader, writer, host, port):
    from_server, to_server = await asyncio.open_connection(host, port)
    await asyncio.gather(copy(reader, to_server), copy(from_server, writer))


async def http_proxy(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    host, port = head.split()[1].decode().split(":")
    if base64.b64encode(LOGIN) in head and host in NAMES:
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await relay(reader, writer, SERVER, port)
    else:
        writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        writer.close()


async def socks_proxy(reader, writer):
    async def field(skip):
        return await reader.readexactly((await reader.readexactly(skip + 1))[skip])

    await field(1)
    writer.write(b"\5\2")
    login = await field(1) + b":" + await field(0)
    writer.write(b"\1\0")
    host, port = (await field(4)).decode(), int.from_bytes(await reader.readexactly(2), "big")
    if login == LOGIN and host in NAMES:
        writer.write(b"\5\0\0\1" + bytes(6))
        await relay(reader, writer, SERVER, port)
    writer.close()


async def gateway(reader, writer):
    await relay(reader, writer, "127.0.0.1", 3133)


class Issuer(BaseHTTPRequestHandler):
    refreshes = 0

    def answer(self, status, body):
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(text)

    def do_GET(self):
        self.answer(200, {"token_endpoint": "http://127.0.0.1:3132/token"})

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if form["refresh_token"] != [f"refresh-{Issuer.refreshes}"]:
            self.answer(400, {"error": "invalid_grant"})
            return
        Issuer.refreshes += 1
        token, refresh = Path("office/token").read_text().strip(), f"refresh-{Issuer.refreshes}"
        self.answer(200, {"access_token": "unused", "id_token": token, "refresh_token": refresh})


async def main():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("office/office.crt", "office/office.key")
    await asyncio.start_server(http_proxy, "127.0.0.1", 3128)
    await asyncio.start_server(http_proxy, "127.0.0.1", 3129, ssl=tls)
    await asyncio.start_server(socks_proxy, "127.0.0.1", 3130)
    await asyncio.start_server(gateway, "127.0.0.1", 3131, ssl=tls)
    threading.Thread(target=HTTPServer(("127.0.0.1", 3132), Issuer).serve_forever).start()
    print("the office is open", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
