"""What a model is: its data and scaling, and its circuit, head and loss."""
