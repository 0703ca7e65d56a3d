"""Runs: their identity, their folders and owners, their journals, and the spending ledger."""
