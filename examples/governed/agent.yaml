agent:
  id: governed
  summary: The calculator, behind grants and approvals.

# Starting a server and calling its tools are separate grants. Remove one to see the refusal.
capabilities:
  defaults:
    mcp.connect:calc:
      scope: core
    mcp.call:calc:
      scope: core
