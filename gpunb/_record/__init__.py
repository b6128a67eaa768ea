"""The recorder: starting and stopping, scopes, and reading the ledger out as reports."""
