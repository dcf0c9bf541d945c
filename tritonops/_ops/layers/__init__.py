"""The layers around norms and pools."""
