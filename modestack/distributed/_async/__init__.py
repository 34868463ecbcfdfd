"""Waiting for asynchronous collectives when their tensors are used: `auto_wait`, `CommTensor`.

Both bring calls to `dependencies`, which waits for those in `pending` whose memory a call touches.
`starting` runs a collective, notes it there and gives the caller a `handle`. `draining` waits for
those that nothing uses. It uses no other folder of `distributed`.
"""
