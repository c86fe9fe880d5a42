"""What `autocast` does to a program besides casting it. `registry.py` lists the rewrites."""
