"""All that names a library. `adapter.py` says what can be asked, and `adapters.py` asks it.

An adapter knows a library by the names of its classes, so it imports nothing.
"""
