"""Callbacks for other packages' trainers. Only these files import those packages."""
