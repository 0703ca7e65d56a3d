"""What paid work leaves on disk: the ledger of an entry, and the journal of a run."""
