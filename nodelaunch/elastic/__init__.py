"""Jobs whose nodes agree, through torch's rendezvous backends, on who runs what and when."""
