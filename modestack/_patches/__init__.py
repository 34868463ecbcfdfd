"""What `install()` rebinds in torch and asyncio, and the hook in DataLoader workers.

It may use every folder of the core but `_fingerprint`.
"""
