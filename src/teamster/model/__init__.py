"""What users ask for: resources, pools, units, configuration and errors."""
