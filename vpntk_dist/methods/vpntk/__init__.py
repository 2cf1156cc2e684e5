"""VP-NTK: prompts that are trained until a frozen extractor's view of their samples follows the release."""
