"""What agentd tells monitoring tools: metrics, traces and the audit log."""
