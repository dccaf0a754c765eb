"""Who may do what: grants, approvals, trust, secrets and the operator's options."""
