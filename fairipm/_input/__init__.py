"""Read single arguments: containers, options, numbers and labels."""
