"""witness.py API-URL ETCD-URL...: writes to the API, and counts etcd's voters, until it is ended.

It prints `wrote NAME` for each acknowledged write, and `voters LISTED HEALTHY` for each count.
A ca.crt, client.crt and client.key are in each of api/ and etcd/. It asks etcd directly, and noderoll nothing.
"""

import http.client
import itertools
import json
import os
import ssl
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

# A slow answer from a loaded machine is not a missing one.
DEADLINE = 8
FAILURES = (OSError, http.client.HTTPException)


def tls(directory):
    context = ssl.create_default_context(cafile=f"{directory}/ca.crt")
    context.load_cert_chain(f"{directory}/client.crt", f"{directory}/client.key")
    return context


def post(context, url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, context=context, timeout=DEADLINE) as response:
            return json.load(response)
    except FAILURES:
        return None


def say(line):
    os.write(1, f"{line}\n".encode())


def write(api):
    context, run = tls("api"), time.time_ns()
    for number in itertools.count():
        name = f"write-{run}-{number}"
        if post(context, f"{api}/api/v1/namespaces/kube-public/configmaps", {"metadata": {"name": name}}):
            say(f"wrote {name}")
        time.sleep(0.5)


def count(urls):
    context = tls("etcd")

    def members_by(url):
        """Only a voter with a quorum answers this read. One that a change of leader cut off is sent again."""
        if any(post(context, f"{url}/v3/kv/range", {"key": "AA=="}) for _ in range(2)):
            return post(context, f"{url}/v3/cluster/member/list", {})
        return None

    while True:
        with ThreadPoolExecutor() as pool:
            answers = list(filter(None, pool.map(members_by, urls)))
        members = answers[0]["members"] if answers else []
        say(f"voters {sum(not member.get('isLearner') for member in members)} {len(answers)}")
        urls = [url for member in members for url in member.get("clientURLs", [])] or urls
        time.sleep(0.5)


threading.Thread(target=write, args=[sys.argv[1]], daemon=True).start()
count(sys.argv[2:])
