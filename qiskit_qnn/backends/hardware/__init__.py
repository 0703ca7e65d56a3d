"""What all devices share: placing circuits on a chip, packing jobs, and correcting results."""
