"""What the reports and the generated pages share."""
