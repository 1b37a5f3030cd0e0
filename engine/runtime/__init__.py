"""What travels between stages, and the accounts kept on the way."""
