mod changing;
mod dnf;
mod healing;
mod kills;
mod upstream;
mod virtual_machine;
