"""The pictures in a conversation: from their URLs to what a prompt and a rank need of them."""
