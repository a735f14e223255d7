"""From a kernel to a finite feature map."""
