"""Kachel in other libraries, through their own extension points. Each module here imports only its own host."""
