"""Reading, writing and repairing torch's stack of function modes.

Every change is `commit(f(read()))`. `state` has what a state is and how one gives another, `sync`
has `read` and `commit`, and `enter_exit` has what all scopes share. `bypass` is for a mode whose
scope has ended while its entry is out of reach.

It may use `_dispatch` and `_records`.
"""
