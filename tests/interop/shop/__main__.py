"""Runs one member of the shop on loopback: python -m shop guide --port 9001"""

import argparse
import socket

import uvicorn

from shop import agents, warehouse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=["guide", "inventory", "warehouse"])
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--drop-chain", action="store_true", help="do not copy Reach-Chain")
options = parser.parse_args()

listener = socket.create_server(("127.0.0.1", options.port))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
print(url, flush=True)
if options.name == "warehouse":
    app = warehouse.app()
else:
    app = agents.app(options.name, url, copies_chain=not options.drop_chain)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
