"""The operators: each checks its arguments, picks a back end and registers its gradient."""
