"""What every layer needs: the background loop, secrets, the audit log and safe file writes."""
