"""The only package that names torch's private API. Differences between releases live here."""
