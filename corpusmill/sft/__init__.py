"""Chat data: templates, masks, mixing and packing."""
