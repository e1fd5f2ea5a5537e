"""Speed and accuracy of a server, and two reports side by side."""
