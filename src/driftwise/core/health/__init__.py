"""Watching an adapter without labels, and stepping in when it does harm."""
