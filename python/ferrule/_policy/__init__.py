"""Who may do what: grants, approvals, and the gate that applies them."""
