"""Calls on DTensors under `torch.compile`. It may import `_fallback`, `_spatial` and `_base`.

Dynamo cannot trace the handlers, with their caches, hooks and point-to-point messages. So a call
that has a rule here becomes one node of the graph, which runs torch's function on the local
tensors. Dynamo does not look inside the node, and AOTAutograd then traces all of it, with the sums
of gradients as functional collectives. Every other call breaks the graph, and runs eagerly.
"""
