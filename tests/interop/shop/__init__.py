"""The shop of policies/shop, written with the official Python SDKs.

The agents are scripted stand-ins for a model. All that they know of reachgate is in peers.py.
"""
