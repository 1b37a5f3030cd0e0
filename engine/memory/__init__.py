"""Host buffers that workers share, and the device that they are copied to."""
