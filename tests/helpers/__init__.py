"""What tests in more than one file share. Import it as `helpers`."""
