"""Units followed over time, some of which start a treatment: difference in differences."""
