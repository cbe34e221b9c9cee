"""Runs one member of the shop on loopback: python -m shop guide --port 9001"""

import argparse

from fixtures.serving import serve
from shop import agents, warehouse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=["guide", "inventory", "warehouse"])
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--drop-chain", action="store_true", help="do not copy Reach-Chain")
options = parser.parse_args()

if options.name == "warehouse":
    serve(lambda _url: warehouse.app(), options.port)
else:
    serve(lambda url: agents.app(options.name, url, not options.drop_chain), options.port)
