"""A script that calls `torch.compile`: Dynamo runs its Python, and what it has compiled is replayed."""
