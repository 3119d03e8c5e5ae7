"""Random access to matrices that exceed memory: cached chunks and temporary copies."""
