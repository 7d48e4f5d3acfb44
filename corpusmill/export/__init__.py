"""Write a source or a chat set as a folder that `datasets` opens, and that can be uploaded to the Hub."""
