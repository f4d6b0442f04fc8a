"""The private APIs of PyTorch that ottava uses. tests/python/_torch has a contract for each."""
