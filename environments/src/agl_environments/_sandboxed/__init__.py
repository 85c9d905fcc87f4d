"""What runs inside the two sandboxes. It may import only the standard library."""
